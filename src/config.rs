//! `--config FILE.toml`: options from a file, which become arguments where the command line gives none.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::parser::ValueSource;
use clap::{Arg, ArgMatches, Command, value_parser};
use toml::{Table, Value};

const MAX_BYTES: u64 = 64 << 10;

/// Parses this process's arguments. Every command that uses devices takes a file.
pub fn matches(program: Command) -> Result<ArgMatches> {
    let option = Arg::new("config").long("config").value_name("FILE").value_parser(value_parser!(PathBuf));
    let option = option.help("A TOML file of options, by their names here; the command line wins");
    let program = program.mut_subcommands(|command| match find(&command, "devices") {
        Some(_) => command.arg(option.clone()),
        None => command,
    });
    let mut words: Vec<OsString> = std::env::args_os().collect();
    // What is missing may be in the file.
    let given = program.clone().ignore_errors(true).try_get_matches_from(&words).unwrap_or_default();
    let file = given.subcommand().and_then(|(name, given)| {
        Some((program.find_subcommand(name)?, given, given.try_get_one::<PathBuf>("config").ok()??))
    });
    let Some((command, given, path)) = file else { return Ok(program.get_matches_from(words)) };
    let more = read(path).and_then(|table| arguments(&program, command, given, table));
    words.splice(2..2, more.with_context(|| format!("in {}", path.display()))?);
    Ok(program.try_get_matches_from(words).unwrap_or_else(|error| {
        if error.use_stderr() {
            eprintln!("With the options in {}:", path.display());
        }
        error.exit()
    }))
}

fn read(path: &Path) -> Result<Table> {
    let mut text = String::new();
    std::fs::File::open(path)?.take(MAX_BYTES + 1).read_to_string(&mut text)?;
    ensure!(text.len() as u64 <= MAX_BYTES, "a file of options has at most {MAX_BYTES} bytes");
    Ok(text.parse()?)
}

fn find<'a>(command: &'a Command, name: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| arg.get_long().unwrap_or(arg.get_id().as_str()) == name)
}

/// One file serves all commands, so each leaves out the options that only others have.
fn arguments(
    program: &Command,
    command: &Command,
    given: &ArgMatches,
    table: Table,
) -> Result<Vec<OsString>> {
    let is_given = |arg: &Arg| given.value_source(arg.get_id().as_str()) > Some(ValueSource::DefaultValue);
    let mut words = Vec::new();
    for (key, value) in table {
        let name = key.replace('_', "-");
        let mut takers = program.get_subcommands().filter(|command| find(command, "config").is_some());
        let known = name != "config" && takers.any(|command| find(command, &name).is_some());
        ensure!(known, "{key:?} is not an option; `tandem {} --help` lists them", command.get_name());
        let Some(arg) = find(command, &name) else { continue };
        let displaces = |other: &Arg| other == arg || command.get_arg_conflicts_with(other).contains(&arg);
        if command.get_arguments().any(|other| is_given(other) && displaces(other)) {
            continue;
        }
        match (value, arg.get_action().takes_values()) {
            (Value::Boolean(set), false) => words.extend(set.then(|| format!("--{name}"))),
            (_, false) => bail!("{key} must be true or false"),
            (value, true) if arg.is_positional() => words.insert(0, text(&key, value)?),
            (value, true) => words.push(format!("--{name}={}", text(&key, value)?)),
        }
    }
    Ok(words.into_iter().map(OsString::from).collect())
}

fn text(key: &str, value: Value) -> Result<String> {
    Ok(match value {
        Value::String(text) => text,
        Value::Integer(number) => number.to_string(),
        Value::Float(number) => number.to_string(),
        Value::Array(items) => {
            items.into_iter().map(|item| text(key, item)).collect::<Result<Vec<_>>>()?.join(",")
        }
        _ => bail!("{key} must be a string, a number or a list"),
    })
}
