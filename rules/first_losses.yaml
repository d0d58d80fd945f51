# The losses of the first three steps of run 0, computed in float64 at the reference global batch.
tiny: [2.947215627697532, 2.652722809370065, 2.503742025836386]
small: [2.875295950985753, 2.677009699148905, 2.6233841976159833]
