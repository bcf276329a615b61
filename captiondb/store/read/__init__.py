"""Reading a file, shards, or a VirTex file."""
