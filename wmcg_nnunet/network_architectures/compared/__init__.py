"""The baseline networks that the WMCG paper compares with."""
