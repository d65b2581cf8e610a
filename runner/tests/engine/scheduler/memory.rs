//! Requests that do not all fit on a GPU.

use std::sync::Arc;

use hotseat_runner::Plan;

use super::*;
use crate::spy::Controls;

const DEVICE: &str = "candle0";

/// With memory for one sequence of the whole context, and not a byte more.
fn cramped(model: &TinyModel, context: usize) -> Options {
    let mut options = serving(DEVICE, 32, 1);
    options.context = Some(context);
    options.gpu_layers = Some(99);
    options.stream_from = Some(usize::MAX);
    let plan = Plan::new(&Checkpoint::open(model.save().path()).unwrap(), &plugins(), &options).unwrap();
    let bytes = (plan.memory()[1].total_mib * hotseat_cache_policies::MIB).round() as u64;
    options.device_bytes = Some(bytes);
    options.parallel = 3;
    options
}

#[test]
fn texts_that_outgrow_the_memory_take_turns_and_lose_nothing() {
    for model in [TinyModel::mixtral(), TinyModel::recorded(WINDOWED).0] {
        let options = cramped(&model, 256);
        let lone_peak = {
            let mut desk = Desk::new(load(&model, &options));
            desk.answer(request(&words(0, 40), 200));
            desk.scheduler.engine().device_peak_bytes()
        };
        let mut desk = Desk::new(load(&model, &options));
        let prompts = [0, 1, 2].map(|text| words(text, 20));
        let ids = prompts.each_ref().map(|prompt| desk.add(request(prompt, 150)));

        // All start, the later ones are parked, and they come back.
        desk.step_until(|desk| ids.iter().all(|id| desk.heard[id].tokens.len() > 1));
        assert!(desk.heard[&ids[0]].stop.is_none());
        desk.step_until(|desk| desk.scheduler.waiting() == 2);
        let mut plain = plain_engine(&model);
        for (id, prompt) in ids.into_iter().zip(&prompts) {
            let heard = desk.outcome(id);
            assert_eq!((heard.tokens.len(), heard.stats.timings().prompt_n), (150, 20));
            assert_close(&heard.logits, &reference(&mut plain, prompt, &heard.tokens), id);
        }
        assert!(desk.scheduler.engine().device_peak_bytes() <= lone_peak);
    }
}

#[test]
fn a_request_that_cannot_have_its_context_waits_and_is_not_overtaken() {
    let model = TinyModel::mixtral();
    let mut desk = Desk::new(load(&model, &cramped(&model, 256)));
    let first = desk.add(request(&words(0, 150), 20));
    let second = desk.add(request(&words(1, 150), 20));
    let small = desk.add(request(&words(2, 5), 20));
    desk.step_until(|desk| desk.heard[&first].stop.is_some());
    assert_eq!([second, small].map(|id| desk.heard[&id].reused), [None, None]);
    assert_eq!([second, small].map(|id| desk.outcome(id).tokens.len()), [20, 20]);
}

#[test]
fn a_back_end_that_can_neither_save_nor_free_still_answers_everyone() {
    let model = TinyModel::mixtral();
    let controls = Arc::new(Controls::default());
    let mut desk = Desk::new(try_load(&model, &controls.plugins(), &cramped(&model, 256)).unwrap());
    let prompts = [words(0, 60), words(1, 60), [words(0, 30), words(2, 30)].concat()];
    let ids = prompts.each_ref().map(|prompt| desk.add(request(prompt, 40)));
    let mut plain = plain_engine(&model);
    for (id, prompt) in ids.into_iter().zip(&prompts) {
        let heard = desk.outcome(id);
        assert_eq!(heard.stop, Some(Stop::Limit), "{:?}", heard.error);
        assert_close(&heard.logits, &reference(&mut plain, prompt, &heard.tokens), id);
    }
}

#[test]
fn without_ram_for_it_an_idle_conversation_shrinks_to_make_room() {
    let model = TinyModel::mixtral();
    let mut options = cramped(&model, 256);
    options.cache_ram = CacheRam::Bytes(0);
    let mut desk = Desk::new(load(&model, &options));
    desk.answer(request(&words(0, 100), 2));
    desk.answer(request(&words(1, 30), 2));
    desk.answer(request(&[&words(0, 20)[..], &words(2, 9)].concat(), 2));
    assert_eq!(desk.answer(request(&words(0, 110), 2)).reused, Some(100));
}

#[test]
fn a_request_does_not_wait_for_room_to_restore_a_conversation_far_longer_than_its_own() {
    let model = TinyModel::mixtral();
    let mut desk = Desk::new(load(&model, &cramped(&model, 256)));
    desk.answer(request(&words(0, 220), 2));
    let running = desk.add(request(&words(1, 100), 20));
    desk.step_until(|desk| !desk.heard[&running].tokens.is_empty());
    let short = desk.add(request(&words(0, 40), 2));
    desk.step();
    assert_eq!(desk.heard[&short].reused, Some(0));
}
