"""Examples of custom models and analyses. Every module runs as a script and is tested."""
