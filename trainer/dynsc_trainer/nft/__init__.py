"""DiffusionNFT stages."""
