//! What is special about the mpi transport: MPI starts its ranks and introduces them to each other.

use polyrail_bootstrap::Role;
use polyrail_link::{Exchange, Result, Settings, Setup};
use polyrail_mpi::{Communicator, Mpi};

use super::{COMPILED, Catalogue};

/// `auto` takes MPI only where nothing else joins processes, since the choice must precede the ranks' first exchange.
fn is_only_choice() -> bool {
    COMPILED.iter().all(|transport| ["mpi", "sim"].contains(&transport.name))
}

pub(super) fn priority(_: &Settings) -> u8 {
    is_only_choice().into()
}

pub(super) fn is_wanted(settings: &Settings) -> bool {
    let rails = &settings.transport.0;
    if rails.is_empty() { is_only_choice() } else { rails.iter().any(|rail| rail.transport == "mpi") }
}

impl Catalogue {
    /// MPI as the job's exchange, if its rail is wanted. Also if it is running anyway, for then it holds the launcher's
    /// connection.
    pub(crate) fn exchange_over_mpi(&mut self, settings: &Settings) -> Result<Option<Box<dyn Exchange>>> {
        if self.communicator.is_none() && !polyrail_mpi::is_running() {
            // `MPI_Init` would take the inherited variables for this process's own.
            self.skips_mpi = matches!(polyrail_bootstrap::get_role(), Role::ChildOfRank | Role::InteractiveCommand);
            if self.skips_mpi || !is_wanted(settings) {
                return Ok(None);
            }
        }
        if self.communicator.is_none() {
            let only_rank_check = polyrail_bootstrap::check_is_only_rank();
            let world = Communicator::world(settings)?;
            if world.size() == 1 {
                only_rank_check?;
            }
            polyrail_bootstrap::claim_rank_for_mpi();
            self.communicator = Some(world);
        }
        Ok(self.communicator.clone().map(|communicator| Box::new(communicator) as _))
    }

    pub(super) async fn open_mpi(&self, setup: &mut Setup<'_>) -> Result<Mpi> {
        // There is none yet if the program brought its own exchange.
        let communicator = self.communicator.clone().map_or_else(|| Communicator::world(setup.settings), Ok);
        setup.share(communicator.as_ref().map(drop).map_err(Clone::clone)).await?;
        polyrail_mpi::open(setup, &communicator?).await
    }
}
