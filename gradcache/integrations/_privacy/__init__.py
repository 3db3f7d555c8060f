"""What `gradcache.integrations.opacus` is made of. docs/privacy.md has the argument.

A unit is what gets clipped: one record in `per_example_step`, and one group in `group_step`. The
code upholds three rules.

1. A unit's gradient is a function of that unit's records alone.
2. A unit that cannot be computed adds nothing, and the step is noised and counted all the same.
3. A set-up that would break the bound is refused. If it took data to show that, it stays refused.
"""
