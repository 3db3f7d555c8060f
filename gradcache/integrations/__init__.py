"""Adapters for other libraries. `import gradcache` imports none of them."""
