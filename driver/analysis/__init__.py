"""What a model computes, costs and takes: a file for each public function."""
