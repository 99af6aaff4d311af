"""What makes every model of scvi-tools run on ``mps``. Each cause is cured in the code that the models share."""
