"""Where a chart's marks go. The templates draw them as SVG, and so escape every name."""
