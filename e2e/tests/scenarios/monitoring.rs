//! Health, metrics and logs.

use std::collections::BTreeSet;

use holdfast_e2e::lab::tools;

use crate::prelude::*;

fn metric_names(text: &str) -> BTreeSet<&str> {
    text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_')
        .filter(|word| word.starts_with("holdfast_"))
        .map(|word| word.trim_end_matches("_bucket"))
        .collect()
}

#[test]
fn metrics_tell_what_happened_and_every_query_and_doc_names_real_ones() {
    scenario(|| {
        let lab = without_proxy();
        let holder = lab.serve_web("");
        lab.move_to(&BOTH, "n3");
        lab.crash("n3");
        let heir = lab.moved(&BOTH, &["n3"]);
        let scrape = |node: &str, program| lab.monitor(node, program, "/metrics").unwrap();
        let agent = scrape(&heir, AGENT);
        let operators =
            lab.operators().iter().map(|node| scrape(node, OPERATOR)).collect::<String>();
        for line in [
            r#"holdfast_address_held{address="192.0.2.64",link="eth0",service_namespace="default",service_name="web"} 1"#,
            "holdfast_failovers_total 2",
            r#"holdfast_outage_seconds_count{planned="false"} 2"#,
        ] {
            assert!(agent.contains(line), "{line}\n{agent}");
        }
        assert!(operators.contains(r#"holdfast_pool_used{pool="lan"} 2"#), "{operators}");
        let moves = operators
            .lines()
            .filter_map(|line| line.strip_prefix(r#"holdfast_moves_total{reason="StandIn"} "#));
        assert!(moves.map(|count| count.parse::<f64>().unwrap()).sum::<f64>() >= 1.0);
        assert_eq!(lab.monitor(&holder, AGENT, "/healthz").as_deref(), Some("ok\n"));

        let both = agent + &operators;
        let declared =
            both.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' '));
        let real: BTreeSet<_> = declared
            .map(|(name, kind)| format!("{name}{}", if kind == "counter" { "_total" } else { "" }))
            .collect();
        let read = |file| std::fs::read_to_string(tools::repository().join(file)).unwrap();
        assert_eq!(
            metric_names(&read("docs/operations.md")),
            real.iter().map(String::as_str).collect()
        );
        let alerts = read("config/monitoring/alerts.yaml");
        let dashboard = read("config/monitoring/dashboard.json");
        for text in [&alerts, &dashboard] {
            assert!(
                metric_names(text).len() > 5
                    && metric_names(text).iter().all(|name| real.contains(*name)),
                "{:?}",
                metric_names(text)
            );
        }
        let panels = items(&serde_json::from_str::<Value>(&dashboard).unwrap()["panels"]);
        let rules: Vec<_> = panels
            .iter()
            .flat_map(|panel| items(&panel["targets"]))
            .map(|target| json!({"record": "query", "expr": target["expr"]}))
            .collect();
        let file = tools::write(
            "queries.json",
            json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string(),
        );
        net::shell(SWITCH, &format!("promtool check rules {file}"));
    });
}

#[test]
fn nothing_is_logged_or_written_at_rest_and_logs_can_be_json() {
    scenario(|| {
        let lab = Setup { operator_arguments: &["--log-format=json"], ..Setup::bare() }.start();
        lab.serve_web("");
        until("the pool has counted", || {
            lab.api.get(Kind::Pool, "lan")["status"]["used"] == 2
                && lab.api.events("web").matches("is given to").count() == 2
        });
        let logs = || {
            lab.run
                .list()
                .iter()
                .filter(|key| [AGENT, OPERATOR].contains(&key.1.as_str()))
                .map(|key| lab.run.log(&key.0, &key.1))
                .collect::<Vec<_>>()
        };
        let before = logs();
        throughout(seconds(1), "no line is logged", || logs() == before);
        lab.take_requests();
        throughout(seconds(15), "no line is logged", || logs() == before);
        let requests = lab.take_requests();
        assert!(
            !requests.is_empty() && requests.iter().all(|request| request.resource == "leases"),
            "{requests:?}"
        );
        let lines: Vec<Value> = lab
            .run
            .log(&lab.leader(), OPERATOR)
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect();
        assert!(lines.iter().any(|line| line["address"] == V4 && line["reason"] == "Allocated"));

        lab.lose_api_server();
        lab.run.stop("n1", AGENT);
        lab.run.start("n1", AGENT);
        until("it is alive", || lab.monitor("n1", AGENT, "/healthz").is_some());
        assert_eq!(lab.monitor("n1", AGENT, "/readyz"), None);
    });
}
