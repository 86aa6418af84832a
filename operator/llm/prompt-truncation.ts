import { getMessageText, type Message, type Tokens } from './messages.ts';

// Tokenizers average at most about 5 characters per token in alphabetic scripts, and under 2 in Chinese, Japanese and
// Korean. Bytes are no measure: a token of Russian or Hindi has 7 to 9.
const MAX_CHARACTERS_PER_TOKEN = 6;
const MAX_CJK_CHARACTERS_PER_TOKEN = 2.5;
const CJK = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]+/gu;
// Indentation and table rules take one token for dozens of characters.
const PADDING = /[\s\p{P}\p{S}]{4,}/gu;

function estimateMinTokens(messages: Message[]): number {
  const text = messages.map(getMessageText).join('').replace(PADDING, '    ');
  const otherLength = text.replace(CJK, '').length;
  return otherLength / MAX_CHARACTERS_PER_TOKEN + (text.length - otherLength) / MAX_CJK_CHARACTERS_PER_TOKEN;
}

/** Ollama silently truncates a prompt to its context window. `input` is then near a power of two and implausibly low. */
export function isPromptTruncated(messages: Message[], { input }: Tokens): boolean {
  const contextWindow = 2 ** Math.round(Math.log2(input));
  return contextWindow >= 2048 && Math.abs(input - contextWindow) <= 4 && estimateMinTokens(messages) > input;
}
