import torch

torch.set_num_threads(1)
torch.manual_seed(0)


class PlanarArm:
    def __init__(self, lengths):
        self.lengths = torch.tensor(lengths)

    def end_effector(self, joints):
        heading = joints.cumsum(0)
        return torch.stack([self.lengths @ heading.cos(), self.lengths @ heading.sin()])

    def linearise(self, joints):
        joints = joints.detach().requires_grad_()
        tip = self.end_effector(joints)
        rows = []
        for axis in range(len(tip)):
            coordinate = tip[axis]
            rows.append(torch.autograd.grad(coordinate, joints, retain_graph=axis < len(tip) - 1)[0])
        return tip.detach(), torch.stack(rows)


def solve_ik(arm, goal, damping=0.05, tolerance=1e-4):
    joints = torch.full_like(arm.lengths, 0.4)
    for iteration in range(30):
        tip, jacobian = arm.linearise(joints)
        miss = goal - tip
        if miss.norm() < tolerance:
            break
        joints += jacobian.T @ torch.linalg.solve(jacobian @ jacobian.T + damping * torch.eye(2), miss)
    return joints, iteration


arm = PlanarArm([1.0, 0.8, 0.5])
for waypoint in ([1.2, 1.0], [0.5, 1.6]):
    pose, used = solve_ik(arm, torch.tensor(waypoint))
    print(waypoint, "->", pose, f"in {used} iterations")
