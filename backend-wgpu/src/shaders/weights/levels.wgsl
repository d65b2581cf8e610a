// What a quad stands for, of the 32 nibbles from the row's `word`th word on.
fn levels(group: Group, word: u32, quad: u32) -> u32 {
    return levels_of(field(group, word + quad % 4u, quad / 4u * 4u, 4u));
}

// What the low nibble of each byte stands for. LEVELS packs 16 signed bytes.
fn levels_of(bytes: u32) -> u32 {
    let nibbles = vec4(bytes) >> vec4(0u, 8u, 16u, 24u);
    let odd_word = (nibbles & vec4(4u)) != vec4(0u);
    let first_half = select(vec4(LEVELS.x), vec4(LEVELS.y), odd_word);
    let second_half = select(vec4(LEVELS.z), vec4(LEVELS.w), odd_word);
    let words = select(first_half, second_half, (nibbles & vec4(8u)) != vec4(0u));
    return pack4xU8(words >> ((nibbles & vec4(3u)) * 8u));
}
