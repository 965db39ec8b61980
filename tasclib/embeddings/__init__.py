"""Embeddings of images, class names and WordNet nouns, with their caches."""
