import { RE2JS, RE2JSException } from 're2js';

export interface Pattern {
  /** False if matching can backtrack, and so needs a timeout. */
  isLinear: boolean;
  test(text: string): boolean;
  /** Ajv caches patterns by this string. */
  toString(): string;
}

// RE2's `\s` is ASCII only, and its `.` excludes only "\n". These are ECMAScript's definitions.
const WHITESPACE = String.raw`\t-\r \xa0\x{1680}\x{2000}-\x{200a}\x{2028}\x{2029}\x{202f}\x{205f}\x{3000}\x{feff}`;
const NON_WHITESPACE =
  String.raw`\x00-\x08\x0e-\x1f!-\x9f\xa1-\x{167f}\x{1681}-\x{1fff}\x{200b}-\x{2027}\x{202a}-\x{202e}` +
  String.raw`\x{2030}-\x{205e}\x{2060}-\x{2fff}\x{3001}-\x{fefe}\x{ff00}-\x{10ffff}`;
const NON_LINE_TERMINATOR = String.raw`[^\n\r\x{2028}\x{2029}]`;

/** What RE2 parses with another meaning: empty classes, backreferences, surrogate escapes and scoped flags. */
const ECMASCRIPT_ONLY = /\[\^?\]|\\[1-9]\d|\\u[dD][89abAB]|\(\?[ims-]+:/;
/** Rust and Python syntax that ECMAScript, without the `u` flag, would match as literal text. */
const FOREIGN_SYNTAX = /\\[pPAzZ]|\[:\w+:\]/;
const ESCAPE = /\\(?:u\{([\da-fA-F]+)\}|u([\da-fA-F]{4})|.)/gs;
const TOKEN = /\[(?:\[:\^?[a-z]+:\]|\\.|[^\]\\])*\]|\\u\{[\da-fA-F]+\}|\\u[\da-fA-F]{4}|\\.|\./gs;

function convertEscapes(token: string, isInClass: boolean): string {
  return token.replace(ESCAPE, (escape, bracedHex?: string, hex?: string) => {
    if (bracedHex ?? hex) return `\\x{${bracedHex ?? hex}}`;
    if (escape === '\\Z') return '\\z';
    const ranges = escape === '\\s' ? WHITESPACE : escape === '\\S' ? NON_WHITESPACE : undefined;
    return ranges ? (isInClass ? ranges : `[${ranges}]`) : escape;
  });
}

function compileLinear(source: string): RE2JS | undefined {
  if (ECMASCRIPT_ONLY.test(source)) return undefined;
  const dot = /\(\?[a-z]*s[a-z]*\)/.test(source) ? '.' : NON_LINE_TERMINATOR;
  try {
    return RE2JS.compile(
      source.replace(TOKEN, (token) => (token === '.' ? dot : convertEscapes(token, token.startsWith('[')))),
    );
  } catch (error) {
    if (error instanceof RE2JSException) return undefined;
    throw error;
  }
}

function compileBacktracking(source: string): RegExp {
  // The `u` flag rejects a redundant escape such as `\-`.
  const unicodeSource = source.replace(/\\([ -/:-@[-`{-~])/g, (_, symbol: string) => {
    return `\\x${symbol.charCodeAt(0).toString(16)}`;
  });
  try {
    return new RegExp(unicodeSource, 'u');
  } catch (error) {
    if (FOREIGN_SYNTAX.test(source)) throw error;
    // Zod emits the source of a RegExp, which is usually written without that flag.
    return new RegExp(source);
  }
}

/**
 * Compiles a schema's regular expression with RE2, which takes linear time and also reads Pydantic's Rust syntax.
 * Lookarounds and backreferences need V8's backtracking engine.
 */
export function compilePattern(source: string): Pattern {
  const linear = compileLinear(source);
  const matcher = linear ?? compileBacktracking(source);
  return { isLinear: Boolean(linear), test: (text) => matcher.test(text), toString: () => source };
}
