"""Loading the models and calibration files that users name."""
