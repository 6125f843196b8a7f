"""What `dpgeo benchmark` measures. Nothing here is public."""
