"""The private members of torch that gradcache relies on. Check these after upgrading torch."""
