"""A finished run at work: predicting and exporting."""
