"""Where a run is heading: ScaleRL's curve, fitted to held-out reward against compute."""
