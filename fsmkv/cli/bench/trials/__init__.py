"""One file a measurement, behind the interface in `trial`."""
