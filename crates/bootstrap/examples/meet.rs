//! Checks that the ranks of a job can meet, without opening any rail. Run it under the launcher in question.
//!
//! Two exchanges coexist and a third follows them, as in a program with several polyrail instances.

use polyrail_link::{Config, Error, Exchange, Result};

fn main() -> Result<()> {
    let settings = Config::default().resolve()?;
    // libpmix sets this one for itself.
    let variables = || std::env::vars_os().filter(|(name, _)| name != "PMIX_MCA_psec");
    let before: Vec<_> = variables().collect();
    let join = || polyrail_bootstrap::detect(&settings)?.ok_or(Error::bootstrap("no launcher started this process"));
    pollster::block_on(async {
        let (mut first, mut second) = (join()?, join()?);
        for length in [0, 1, 200, 700, 100_000] {
            check(&mut *first, length).await?;
            check(&mut *second, length + 1).await?;
        }
        first.finish().await?;
        second.finish().await?;
        let mut third = join()?;
        check(&mut *third, 200).await?;
        assert!(variables().eq(before), "the environment has changed");
        println!("rank {} of {} met the others", third.rank(), third.size());
        third.finish().await
    })
}

async fn check(exchange: &mut dyn Exchange, length: usize) -> Result<()> {
    let value_of = |rank: usize| -> Vec<u8> { (0..length * (rank % 2 + 1)).map(|at| (at + rank) as u8).collect() };
    let gathered = exchange.all_gather(value_of(exchange.rank())).await?;
    assert!(gathered.into_iter().eq((0..exchange.size()).map(value_of)), "a value has changed on its way");
    Ok(())
}
