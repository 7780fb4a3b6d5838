"""`wmcg report`: scoring, summary statistics, tables and the HTML page."""
