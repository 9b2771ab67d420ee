_target_: kindling_project.models.tabular.TabularEnsemble
members: 8
width: 96
depth: 2
embedding: 8 # the size of each number's embedding
dropout: 0.1
