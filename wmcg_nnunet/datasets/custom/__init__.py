"""`wmcg convert custom`. The modules that worker processes run do not import PyTorch."""
