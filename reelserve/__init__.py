"""Video, image and vision-language models on Ray Serve."""
