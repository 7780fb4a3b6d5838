"""`wmcg robustness`: measures how predictions change when a scan is rotated, scaled or sheared."""
