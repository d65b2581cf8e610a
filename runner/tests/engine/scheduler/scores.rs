//! The log-probabilities of a prompt's tokens and of a reply's.

use super::*;

/// One [`Progress::Scored`].
#[derive(Debug, PartialEq)]
pub(super) struct Score {
    pub(super) position: usize,
    pub(super) token: u32,
    pub(super) logprob: f32,
    pub(super) likeliest: Vec<(u32, f32)>,
}

fn scoring(prompt: &[u32], tokens: usize) -> Request {
    let mut request = request(prompt, tokens);
    request.top_logprobs = Some(2);
    request.scores_prompt = true;
    request
}

/// Holds a request's scores to the logits that a plain engine computes for its prompt and reply.
#[track_caller]
fn assert_scores(plain: &mut Engine, prompt: &[u32], heard: &Heard, case: impl std::fmt::Debug) {
    let text = [prompt, &heard.tokens].concat();
    plain.truncate(0);
    let all_logits = score(plain, &text[..text.len() - 1]);
    assert_eq!(heard.scores.len(), text.len() - 1, "{case:?}");
    for (position, (got, logits)) in (1..).zip(heard.scores.iter().zip(all_logits)) {
        let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let is_near = |logprob: f32, logit: f32| (f64::from(logprob - logit) + log_total).abs() < 1e-3;
        let mut ranked = logits.clone();
        ranked.sort_by(|first, second| second.total_cmp(first));
        assert_eq!((got.position, got.token, got.likeliest.len()), (position, text[position], 2), "{case:?}");
        assert!(is_near(got.logprob, logits[got.token as usize]), "{got:?}: {case:?}");
        for (&(token, logprob), want) in got.likeliest.iter().zip(ranked) {
            assert!(is_near(logprob, logits[token as usize]) && is_near(logprob, want), "{got:?}: {case:?}");
        }
    }
}

#[test]
fn a_prompt_is_scored_whole_beside_others_and_although_it_is_kept() {
    for family in ["qwen2_moe", WINDOWED, RECURRENT] {
        let (model, _) = TinyModel::recorded(family);
        let mut plain = plain_engine(&model);
        for device in gpus().into_iter().chain(["cpu".into()]) {
            let mut desk = Desk::new(load(&model, &serving(&device, 32, 4)));
            let long = words(0, 75);
            let short = words(1, 9);
            desk.answer(request(&long, 2));
            let bystander = desk.add(request(&words(2, 40), 12));
            let ids = [desk.add(scoring(&long, 3)), desk.add(scoring(&short, 0))];
            for (id, prompt) in ids.into_iter().zip([&long, &short]) {
                let heard = desk.outcome(id);
                assert_eq!(heard.reused, Some(0));
                assert_scores(&mut plain, prompt, &heard, (family, &device));
            }
            assert_eq!(desk.outcome(bystander).scores, []);
        }
    }
}

#[test]
fn a_token_is_scored_once_although_a_shared_step_fails() {
    const SPOILT: usize = VOCABULARY - 1;
    let (mut model, _) = TinyModel::recorded(RECURRENT);
    let embeddings = model.tensors.get_mut("model.embed_tokens.weight").unwrap();
    let mut rows: Logits = embeddings.to_vec2().unwrap();
    rows[SPOILT].fill(f32::NAN);
    *embeddings = candle_core::Tensor::new(rows, &candle_core::Device::Cpu).unwrap();

    let mut desk = Desk::new(load(&model, &serving("cpu", 32, 2)));
    let prompt = words(0, 50);
    let scored = desk.add(scoring(&prompt, 0));
    desk.step();
    // It shares the second step, after which the other's recurrent state is computed again from the start.
    let spoilt = desk.add(request(&[1, SPOILT as u32, 2], 1));
    let heard = desk.outcome(scored);
    assert!(heard.stats.timings().prompt_n > 50);
    assert_scores(&mut plain_engine(&model), &prompt, &heard, "after a failure");
    assert!(matches!(desk.outcome(spoilt).error, Some(Error::NotFinite)));
}
