//! Heat diffusion on a square plate, split among the ranks in both dimensions.
//!
//! Each rank keeps its tile in one array with a ring of ghost cells. In each step it receives the ghosts while it
//! updates the cells that need none. At the end rank 0 checks the plate against a serial solve.

use std::ops::Range;
use std::time::Instant;

use polyrail::buffer::{Halo, Part};
use polyrail::{Comm, Grid, GridMut, Result};

const SIDE: usize = 512;
const STEPS: usize = 1000;
const DIFFUSIVITY: f64 = 0.2;

/// A rank's part of the plate, and the ranks around it.
struct Tile {
    rows: Range<usize>,
    columns: Range<usize>,
    /// North, south, west and east. `None` at the plate's edge, where the ghosts stay cold.
    neighbours: [Option<usize>; 4],
}

impl Tile {
    fn of(rank: usize, ranks: usize) -> Self {
        let down = (1..=ranks.isqrt()).rfind(|&down| ranks.is_multiple_of(down)).unwrap_or(1);
        let across = ranks / down;
        let (row, column) = (rank / across, rank % across);
        let neighbours = [
            (row > 0).then(|| rank - across),
            (row + 1 < down).then_some(rank + across),
            (column > 0).then(|| rank - 1),
            (column + 1 < across).then_some(rank + 1),
        ];
        let share = |index: usize, parts: usize| index * SIDE / parts..(index + 1) * SIDE / parts;
        Self { rows: share(row, down), columns: share(column, across), neighbours }
    }

    /// The length of a row, with its ghosts.
    fn width(&self) -> usize {
        self.columns.len() + 2
    }

    /// A hot disc on a cold plate.
    fn initial(&self) -> Vec<f64> {
        let mut cells = vec![0.0; (self.rows.len() + 2) * self.width()];
        let mut interior = GridMut::new(&mut cells, self.width()).halo(1).interior;
        for (i, row) in self.rows.clone().enumerate() {
            for (j, column) in self.columns.clone().enumerate() {
                let hot = row.abs_diff(SIDE * 2 / 5).pow(2) + column.abs_diff(SIDE * 3 / 5).pow(2) < (SIDE / 4).pow(2);
                interior[i][j] = if hot { 100.0 } else { 0.0 };
            }
        }
        cells
    }
}

/// Updates the cells of `next` that have all four neighbours in `now`, which is one cell larger on each side.
fn diffuse(now: Grid<f64>, mut next: GridMut<f64>) {
    for i in 0..next.shape().0 {
        let (above, row, below) = (&now[i][1..], &now[i + 1], &now[i + 2][1..]);
        for (((new, row), above), below) in next[i].iter_mut().zip(row.windows(3)).zip(above).zip(below) {
            *new = row[1] + DIFFUSIVITY * (above + below + row[0] + row[2] - 4.0 * row[1]);
        }
    }
}

fn step(world: &Comm, tile: &Tile, now: &mut [f64], next: &mut [f64]) -> Result<()> {
    let (rows, columns) = (tile.rows.len(), tile.columns.len());
    let mut next = GridMut::new(next, tile.width()).halo(1).interior;

    let Halo { interior, north, south, west, east } = GridMut::new(now, tile.width()).halo(1);
    let interior = interior.into_shared();
    let edges = [interior.row(0), interior.row(rows - 1), interior.column(0), interior.column(columns - 1)];
    world.scope(|scope| {
        for ((neighbour, ghosts), edge) in tile.neighbours.into_iter().zip([north, south, west, east]).zip(edges) {
            scope.from(neighbour).start(ghosts);
            scope.to(neighbour).start(edge);
        }
        diffuse(interior, next.reborrow().block(1..rows - 1, 1..columns - 1));
        Ok(())
    })?;

    let now = Grid::new(now, tile.width());
    for row in [0, rows - 1] {
        diffuse(now.block(row..row + 3, ..), next.reborrow().block(row..=row, ..));
    }
    for column in [0, columns - 1] {
        diffuse(now.block(.., column..column + 3), next.reborrow().block(.., column..=column));
    }
    Ok(())
}

fn solve(tile: &Tile, mut step: impl FnMut(&mut [f64], &mut [f64]) -> Result<()>) -> Result<Vec<f64>> {
    let (mut now, mut next) = (tile.initial(), tile.initial());
    for _ in 0..STEPS {
        step(&mut now, &mut next)?;
        std::mem::swap(&mut now, &mut next);
    }
    Ok(now)
}

fn main() -> Result<()> {
    let job = polyrail::launch(4)?;
    let world = job.world();
    let tile = Tile::of(world.rank(), world.size());

    world.barrier()?;
    let start = Instant::now();
    let cells = solve(&tile, |now, next| step(&world, &tile, now, next))?;
    world.barrier()?;
    let elapsed = start.elapsed();

    let sent =
        world.to(0).start(Part::strided(cells, tile.width() + 1..2 * tile.width() - 1, tile.rows.len(), tile.width())?);
    if world.rank() == 0 {
        let mut plate = vec![0.0; SIDE * SIDE];
        for rank in 0..world.size() {
            let Tile { rows, columns, .. } = Tile::of(rank, world.size());
            world.from(rank).recv_into(GridMut::new(&mut plate, SIDE).block(rows, columns))?;
        }
        let whole = Tile::of(0, 1);
        let serial = solve(&whole, |now, next| {
            diffuse(Grid::new(now, whole.width()), GridMut::new(next, whole.width()).halo(1).interior);
            Ok(())
        })?;
        let (plate, serial) = (Grid::new(&plate, SIDE), Grid::new(&serial, whole.width()).block(1..=SIDE, 1..=SIDE));
        assert!((0..SIDE).all(|row| plate[row] == serial[row]), "the result differs from the serial solve");
        let (ranks, transport) = (world.size(), job.engine().transport());
        println!(
            "{SIDE} x {SIDE} cells, {STEPS} steps, {ranks} ranks on {transport}: {elapsed:.1?}, equal to the serial solve"
        );
    }
    sent.wait()?;
    job.shutdown()
}
