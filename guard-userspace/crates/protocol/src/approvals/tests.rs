use std::path::Path;

use super::Config;

#[test]
fn an_empty_table_serves_the_page_on_loopback() {
    let config: Config = toml::from_str("").unwrap();
    assert_eq!(config, Config::default());
    assert_eq!(config.web_port(), Some(9478));
    assert!(config.secret_files().is_empty());
}

#[test]
fn the_floor_learns_the_port_and_the_token_file() {
    let text = "web = '[::1]:80'\n[telegram]\ntoken_file = '/t'\nchat = -5\nusers = [7]";
    let config: Config = toml::from_str(text).unwrap();
    assert_eq!(config.web_port(), Some(80));
    assert_eq!(config.secret_files(), [Path::new("/t")]);
    assert_eq!(toml::from_str::<Config>("web = 'off'").unwrap().web_port(), None);
}

#[test]
fn bad_values_are_refused_with_their_line() {
    let telegram = "[telegram]\nchat = 1\n";
    for (text, line, message) in [
        ("\nweb = '0.0.0.0:9478'".into(), 2, "loopback only"),
        ("web = '127.0.0.1:0'".into(), 1, "expected an address"),
        ("web = 'localhost'".into(), 1, "expected an address"),
        ("timeout = '0s'".into(), 1, "expected a time"),
        ("timeout = '2days'".into(), 1, "at most"),
        ("time_out = '1m'".into(), 1, "unknown field"),
        (format!("{telegram}token_file = 't'\nusers = [1]"), 3, "absolute"),
        (format!("{telegram}token_file = '/t'\nusers = []"), 4, "at least one"),
        (
            format!("{telegram}token_file = '/t'\nusers = [1]\napi_url = 'http://a.test'"),
            5,
            "https",
        ),
    ] {
        let error = toml::from_str::<Config>(&text).unwrap_err().to_string();
        assert!(error.contains(message) && error.contains(&format!("line {line},")), "{error}");
    }
}
