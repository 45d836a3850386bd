"""What `quantize` needs beside its passes: calls to make, a judge of their results, and a search that repairs."""
