"""Mixed batches: each sample of a batch goes through its own adapter.

Where an architecture keeps each sample's rows together, the batch runs in one pass, and a layer costs one more `bmm`
however many adapters there are. On any other it runs once for each adapter.
"""
