"""Files and folders on a disk, at a URL or in a zip, behind one path type.

`resolve.as_path` turns what a user typed into a `path.AnyPath`. Its kinds are in `local`, `remote`
and `zips`. Servers are reached through `transfers` (whole files), `ranges`, `http` (the one GET),
`clients` (fsspec), `retries` (the one retry loop) and `urls`, each of which builds on those after
it. `staging` publishes output once it is complete, and `local` and `locks` serve disks.

The package guarantees that a file is written whole or not at all, that no message shows a URL's
secrets, and that a server's failure is retried and then raised as `retries.Unreachable`, so that it
never passes for a missing or damaged file.
"""
