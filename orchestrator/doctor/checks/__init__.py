"""One module for each thing that `ranktide doctor` checks."""
