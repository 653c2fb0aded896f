"""Whole-batch derivatives as mapped ones.

Physics-informed code differentiates a whole batch at once:

    u = net(x)                                    # x is (N, 2)
    u_x = grad(u, x, ones)[:, 0]
    u_xx = grad(u_x, x, ones)[:, 0]

As written, that is a reverse pass over a reverse pass. But row i of `u` reads only row i of `x`,
so these are entries of each point's own derivatives, and the same program is

    u_x = vmap(jacobian(net))(x)[:, 0, 0]
    u_xx = vmap(jacobian(jacobian(net)))(x)[:, 0, 0, 0]

from which the planner can choose any of its methods, and the schedule can cut tiles.
`independence` proves that the rows are apart, `chain_rule` writes each derivative in terms of the
points' own, and `mapping` turns those into transforms of a function of one point.
"""
