"""The cache on disk: packed weights and KV pages. Whatever it lacks, or finds damaged, is computed again."""
