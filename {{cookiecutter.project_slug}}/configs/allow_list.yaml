# A saved run's config may name this project's code, your own modules and torch's layers. To let it
# name a library that you trust, add the start of the dotted name, as in [monai.networks.nets].
prefixes: []
