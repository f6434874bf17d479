"""The parts of versus_trl.py and scaling.py."""
