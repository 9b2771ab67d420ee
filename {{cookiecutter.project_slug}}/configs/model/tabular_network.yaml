_target_: kindling_project.models.tabular.TabularNetwork
width: 256
depth: 2
dropout: 0.2
