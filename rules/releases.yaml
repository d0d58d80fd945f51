# The digest of the reference in each release.
- "cbc913ae951002e71385e3f953cfdee38baef2313bbc791c645b2b357abafe9b"
