"""Which records, in what order: permutations, subsets, views and mixtures.

Every order is a pure function of its seeds, the same in any process and in every release. A
`Selection` is some of one store's records. A `Population` puts one or several of those in an order
for each epoch. Nothing here imports torch.
"""
