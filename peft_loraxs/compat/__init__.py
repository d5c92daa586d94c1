"""Everything that depends on the internals of another library: patches, private names and unusual weights.

When an upgrade of torch, PEFT or transformers breaks this package, the fix belongs in this directory.
"""
