# The digest of the reference in each release. Entries are only added, so that old results stay valid.
- "2397033fe198b2db953a47c474a89f75ec6af1a733264f4002a88ce5041971d6"  # 1.0.0
