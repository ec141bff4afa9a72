"""Values to bytes and back.

`values` lays a whole value out as one stream, described by the manifest in `layout`; `rows` and `columns`
hold the two kinds of table, and `plain` is a quick way for the simplest values.
`pickling` writes objects and `unpickling` reads them: `opcodes` limits what a
pickle can do, and `allowlist` and `policy` what it can name.
`nesting` limits its depth, `presets` and `risks` know the entries of `serialization.allow`, and `survey` lists all
that a value names, for a refusal and for `needs`. `libraries` has the constructors for data,
`instances` and `shipping` those for users' objects and code. `visible` strips Arrow data of all that its rows do not
show, with `arrow_arrays` and `arrow_metadata`, and `holders` knows the objects that cannot be stripped so.
"""
