"""The fastest route: a recording of the forward runs on many micro-batches at once.

`tracing` has a `recorder` put the model's torch calls on a `tape`, and `plan` cuts that into
segments, one for each BatchNorm call. An `itinerary` says what to keep in the stash and what to
compute again. A `convoy` of micro-batches follows it through the `interpreter`, and `segments` is
the schedule that leads the convoys.
"""
