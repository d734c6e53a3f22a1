//! Asks a question, prints the answer as it comes, and then its integrity verdict.
//!
//! `cargo run -p tandem-client --example chat -- http://127.0.0.1:8080 "Name three rivers."`

use std::io::Write;
use std::time::Duration;

use tandem_client::{ChatRequest, Client, Message, Options, Role};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [address, question] =
        Vec::from_iter(std::env::args().skip(1)).try_into().map_err(|_| "usage: chat ADDRESS QUESTION")?;
    let mut builder = Client::builder(address);
    if let Ok(key) = std::env::var("TANDEM_API_KEY") {
        builder = builder.api_key(key);
    }
    let client = builder.connect().await?.with_timeout(Duration::from_secs(300));

    let request = ChatRequest {
        messages: vec![Message::new(Role::User, question)],
        options: Some(Options { max_tokens: Some(200), ..Options::default() }),
        ..ChatRequest::default()
    };
    let mut answer = client.chat(request).await?;
    while let Some(update) = answer.next().await? {
        print!("{}", update.text());
        std::io::stdout().flush()?;
    }

    let reply = answer.finish().await?;
    let integrity = reply.end.integrity.unwrap_or_default();
    let (tokens, level, repairs) =
        (reply.tokens.len(), integrity.verify().as_str_name(), integrity.repairs.len());
    println!("\n[{tokens} tokens match their digest; {level}, {repairs} repairs]");
    Ok(())
}
