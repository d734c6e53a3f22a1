//! The join token: making one, and finding the one that the user gave.

use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tandem_transport::{Identity, Token};

#[derive(clap::Args, Clone)]
#[group(skip)]
pub struct Args {
    /// A file that holds the join token [default: the TANDEM_TOKEN variable]
    #[arg(long, value_name = "FILE")]
    pub token_file: Option<PathBuf>,
}

impl Args {
    pub fn identity(&self) -> Result<Identity> {
        let token = match &self.token_file {
            Some(path) => {
                let text = std::fs::read_to_string(path)
                    .with_context(|| format!("cannot read {}", path.display()))?;
                text.parse().with_context(|| format!("{} holds no token", path.display()))?
            }
            None => {
                let missing = "a cluster needs a join token: set TANDEM_TOKEN or --token-file to the output of `tandem token`";
                std::env::var("TANDEM_TOKEN")
                    .ok()
                    .context(missing)?
                    .parse()
                    .context("TANDEM_TOKEN holds no token")?
            }
        };
        Ok(Identity::new(&token))
    }
}

pub fn print() -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", Token::generate()?)?)
}
