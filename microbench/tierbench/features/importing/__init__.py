"""`devices` lists datasheets, and `import` reads measurements that others made."""
