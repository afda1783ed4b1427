"""Twelve programs in ordinary NumPy, which every compiler gets unchanged, and their arguments."""

import numpy as np


def heat_2d(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] += 0.2 * (
            u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        )


def heat_3d(u, v, steps):
    for _ in range(steps):
        v[1:-1, 1:-1, 1:-1] = 0.4 * u[1:-1, 1:-1, 1:-1] + 0.1 * (
            u[2:, 1:-1, 1:-1]
            + u[:-2, 1:-1, 1:-1]
            + u[1:-1, 2:, 1:-1]
            + u[1:-1, :-2, 1:-1]
            + u[1:-1, 1:-1, 2:]
            + u[1:-1, 1:-1, :-2]
        )
        u, v = v, u
    return u


def wave_2d(now, before, speed, steps):
    for _ in range(steps):
        centre = now[1:-1, 1:-1]
        curve = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * centre
        before[1:-1, 1:-1] = 2 * centre - before[1:-1, 1:-1] + speed[1:-1, 1:-1] * curve
        now, before = before, now
    return now


def maxwell_2d(ex, ey, hz, steps):
    for step in range(steps):
        ey[0, :] = np.sin(0.1 * step)
        ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
        ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
        hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])


def reaction_diffusion(a, b, feed, kill, steps):
    for _ in range(steps):
        u, v = a[1:-1, 1:-1], b[1:-1, 1:-1]
        spread_u = a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2] - 4 * u
        spread_v = b[2:, 1:-1] + b[:-2, 1:-1] + b[1:-1, 2:] + b[1:-1, :-2] - 4 * v
        reaction = u * v * v
        u += 0.16 * spread_u - reaction + feed * (1 - u)
        v += 0.08 * spread_v + reaction - (feed + kill) * v


def flow_step(u, v, p, dt, h, viscosity):
    """Of an incompressible flow in a box with a moving lid."""
    ux, uy = (u[1:-1, 2:] - u[1:-1, :-2]) / (2 * h), (u[2:, 1:-1] - u[:-2, 1:-1]) / (2 * h)
    vx, vy = (v[1:-1, 2:] - v[1:-1, :-2]) / (2 * h), (v[2:, 1:-1] - v[:-2, 1:-1]) / (2 * h)
    source = np.zeros_like(p)
    source[1:-1, 1:-1] = (ux + vy) / dt - ux**2 - 2 * uy * vx - vy**2
    for _ in range(50):
        old = p.copy()
        around = old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1]
        p[1:-1, 1:-1] = (around - h * h * source[1:-1, 1:-1]) / 4
        p[:, -1] = p[:, -2]
        p[:, 0] = p[:, 1]
        p[0, :] = p[1, :]
        p[-1, :] = 0
    uc, vc = u[1:-1, 1:-1].copy(), v[1:-1, 1:-1].copy()
    drag_u = (u[1:-1, 2:] + u[1:-1, :-2] + u[2:, 1:-1] + u[:-2, 1:-1] - 4 * uc) / h**2
    drag_v = (v[1:-1, 2:] + v[1:-1, :-2] + v[2:, 1:-1] + v[:-2, 1:-1] - 4 * vc) / h**2
    px, py = (p[1:-1, 2:] - p[1:-1, :-2]) / (2 * h), (p[2:, 1:-1] - p[:-2, 1:-1]) / (2 * h)
    u[1:-1, 1:-1] = uc + dt * (viscosity * drag_u - uc * ux - vc * uy - px)
    v[1:-1, 1:-1] = vc + dt * (viscosity * drag_v - uc * vx - vc * vy - py)
    u[-1, :] = 1


def n_body(position, mass, softening):
    x, y, z = position[:, 0:1], position[:, 1:2], position[:, 2:3]
    dx, dy, dz = x.T - x, y.T - y, z.T - z
    pull = mass * (dx**2 + dy**2 + dz**2 + softening**2) ** -1.5
    force = np.empty_like(position)
    force[:, 0] = (dx * pull).sum(axis=1)
    force[:, 1] = (dy * pull).sum(axis=1)
    force[:, 2] = (dz * pull).sum(axis=1)
    return force


def blur(image, weights):
    height, width = image.shape[0] - 4, image.shape[1] - 4
    total = np.zeros((height, width, 3), np.float32)
    for row in range(5):
        for column in range(5):
            total += weights[row, column] * image[row : row + height, column : column + width]
    return np.clip(total + 0.5, 0, 255).astype(np.uint8)


def edges(grey, threshold):
    down = grey[:-2] + 2 * grey[1:-1] + grey[2:]
    across = grey[:, :-2] + 2 * grey[:, 1:-1] + grey[:, 2:]
    gx, gy = down[:, 2:] - down[:, :-2], across[2:] - across[:-2]
    strength = np.hypot(gx, gy)
    return strength, np.where(strength > threshold, np.arctan2(gy, gx), np.float32(0))


def life(cells, steps):
    for _ in range(steps):
        rows = cells[:-2] + cells[1:-1] + cells[2:]
        block = rows[:, :-2] + rows[:, 1:-1] + rows[:, 2:]
        cells[1:-1, 1:-1] = (block == 3) | ((block == 4) & (cells[1:-1, 1:-1] == 1))


def black_scholes(price, strike, years, rate, volatility):
    def normal(d):  # Abramowitz and Stegun, 26.2.17
        k = 1 / (1 + 0.2316419 * np.abs(d))
        series = 1.781477937 + k * (-1.821255978 + k * 1.330274429)
        series = k * (0.31938153 + k * (-0.356563782 + k * series))
        tail = 0.3989422804014327 * np.exp(-0.5 * d * d) * series
        return np.where(d > 0, 1 - tail, tail)

    spread = volatility * np.sqrt(years)
    d = (np.log(price / strike) + (rate + 0.5 * volatility**2) * years) / spread
    discounted = strike * np.exp(-rate * years)
    call = price * normal(d) - discounted * normal(d - spread)
    return call, call - price + discounted


def american_put(strikes, price, rate, volatility, steps):
    """On a binomial tree, over one year."""
    up, growth = np.exp(volatility * np.sqrt(1 / steps)), np.exp(rate / steps)
    chance = (growth - 1 / up) / (up - 1 / up)
    prices = (price * up ** np.arange(-steps, steps + 1)).reshape(-1, 1)
    value = np.maximum(strikes - prices[::2], 0)
    for step in range(1, steps + 1):
        held = (chance * value[1:] + (1 - chance) * value[:-1]) / growth
        value = np.maximum(held, strikes - prices[step:-step:2])
    return value[0]


def arguments(name, scale=1.0):
    """`scale` shrinks the first axis."""
    rng = np.random.default_rng(0)

    def grid(rows, *rest, dtype="f8"):
        return rng.random((max(int(rows * scale), 8), *rest), dtype)

    return {
        "heat_2d": lambda: [grid(400, 400), 300],
        "heat_3d": lambda: [grid(64, 64, 64), grid(64, 64, 64), 200],
        "wave_2d": lambda: [*(grid(512, 512, dtype="f4") / 4 for _ in range(3)), 300],
        "maxwell_2d": lambda: [grid(300, 300), grid(300, 300), grid(300, 300), 200],
        "reaction_diffusion": lambda: [grid(256, 256), grid(256, 256) / 4, 0.035, 0.06, 200],
        "flow_step": lambda: [*(grid(200, 200) / 100 for _ in range(3)), 1e-4, 0.01, 0.1],
        "n_body": lambda: [grid(2000, 3), grid(2000), 0.05],
        "blur": lambda: [(grid(1080, 1920, 3) * 255).astype("u1"), rng.random((5, 5), "f4") / 13],
        "edges": lambda: [grid(1080, 1920, dtype="f4"), 0.5],
        "life": lambda: [(grid(1024, 1024) < 0.3).astype("u1"), 100],
        "black_scholes": lambda: [*(grid(10**6) * n + n / 4 for n in (90, 90, 2)), 0.02, 0.3],
        "american_put": lambda: [grid(500) * 40 + 80, 100.0, 0.03, 0.25, 300],
    }[name]()


ALL = [heat_2d, heat_3d, wave_2d, maxwell_2d, reaction_diffusion, flow_step, n_body, blur, edges]
ALL += [life, black_scholes, american_put]
