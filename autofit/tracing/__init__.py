"""From the script's calls to a graph. The script's Python runs once, on arrays that note their operators."""
