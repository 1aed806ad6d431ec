//! Proving knowledge of the job's secret without revealing it.

use hmac::{Hmac, Mac};
use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::{Error, Result, Secret};

/// Random bytes that one end draws for one handshake, so that no recorded [`Proof`] can answer it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Challenge(pub [u8; 16]);

impl Challenge {
    /// Draws one from the system's generator.
    pub fn random() -> Result<Self> {
        let mut bytes = [0; 16];
        getrandom::fill(&mut bytes).map_err(|cause| Error::bootstrap(cause).during("drawing a challenge"))?;
        Ok(Self(bytes))
    }
}

/// What only a holder of the secret can compute. It compares in constant time.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Proof(pub [u8; 32]);

impl PartialEq for Proof {
    fn eq(&self, other: &Self) -> bool {
        constant_time_eq::constant_time_eq_32(&self.0, &other.0)
    }
}

impl Secret {
    /// The HMAC-SHA-256 of `role` and `facts`. To check a peer's proof, compute the same and compare.
    ///
    /// `role` names the protocol and the end that speaks, so that a proof cannot be reflected or used elsewhere.
    /// `facts` holds the checker's [`Challenge`] and all that the proof vouches for, such as both ranks.
    pub fn prove(&self, role: &str, facts: &[&[u8]]) -> Proof {
        let mut mac = Hmac::<Sha256>::new_from_slice(self.as_bytes()).expect("HMAC takes a key of any length");
        for part in [role.as_bytes()].iter().chain(facts) {
            mac.update(&(part.len() as u64).to_le_bytes());
            mac.update(part);
        }
        Proof(mac.finalize().into_bytes().into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proof_depends_on_the_secret_the_role_and_each_fact() {
        let secret = Secret::from("one");
        let proof = secret.prove("caller", &[b"ab", b"c"]);
        assert_eq!(proof, secret.prove("caller", &[b"ab", b"c"]));
        assert_ne!(proof, Secret::from("two").prove("caller", &[b"ab", b"c"]));
        assert_ne!(proof, secret.prove("listener", &[b"ab", b"c"]));
        assert_ne!(proof, secret.prove("caller", &[b"a", b"bc"]));
    }
}
