//! How long reading `gres.conf` takes. Run with `cargo bench -p slurm-conf`.

use divan::Bencher;
use slurm_conf::GresConf;

#[divan::bench(args = [100, 1000, 10000])]
fn gres_conf_lines(bencher: Bencher, lines: usize) {
    let line = |at: usize| {
        format!("NodeName=gpu[{at}0-{at}9] Name=gpu Type=a100 File=/dev/nvidia[0-7] Cores=0-63\n")
    };
    let text: String = (1..=lines).map(line).collect();
    bencher.bench(|| GresConf::read("gres.conf", "gpu42", &mut |_| Ok(text.clone())).unwrap());
}

fn main() {
    divan::main();
}
