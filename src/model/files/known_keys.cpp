#include "model/files/known_keys.h"

namespace regard::model {

constinit const KnownKeys config_keys{
    .name = "config.json",
    .honoured =
        "model_type architectures vocab_size tie_word_embeddings is_causal tokenizer_class "
        "id2label num_labels "
        "sbert_ce_default_activation_function sentence_transformers",
    .harmless =
        "transformers_version _name_or_path name_or_path _commit_hash dtype torch_dtype "
        "output_hidden_states output_attentions return_dict chunk_size_feed_forward "
        "label2id _num_labels problem_type initializer_range attn_implementation "
        "_attn_implementation _attn_implementation_internal _attn_implementation_autoset "
        "experts_implementation _experts_implementation _experts_implementation_internal "
        "auto_map gradient_checkpointing task_specific_params finetuning_task prefix "
        "torchscript use_bfloat16 tf_legacy_loss tie_encoder_decoder output_past sep_token_id "
        "eos_token_ids transformers.js_config",
    .refused =
        "quantization_config pruned_heads per_layer_config transformers_weights "
        "add_cross_attention=false is_encoder_decoder=false"};

constinit const KnownKeys rotary_keys{
    .name = "rope_parameters",
    .honoured =
        "rope_type type rope_theta factor low_freq_factor high_freq_factor "
        "original_max_position_embeddings attention_factor beta_fast beta_slow mscale "
        "mscale_all_dim truncate",
    // The first two belong to a type that is refused.
    .harmless = "short_factor long_factor finetuned",
    .refused = "partial_rotary_factor=1 mrope_section"};

constinit const KnownKeys generation_keys{
    .name = "generation_config.json",
    .honoured = "eos_token_id repetition_penalty decoder_start_token_id",
    // The call's own arguments take the place of those for the longest length and the search.
    .harmless =
        "max_length max_new_tokens max_time do_sample temperature top_k top_p min_p top_h "
        "typical_p epsilon_cutoff eta_cutoff num_return_sequences early_stopping "
        "length_penalty num_beams num_beam_groups diversity_penalty low_memory renormalize_logits "
        "remove_invalid_values use_cache cache_implementation cache_config max_cache_len "
        "output_attentions output_hidden_states output_scores output_logits "
        "return_dict_in_generate pad_token_id bos_token_id use_mtp "
        "is_assistant num_assistant_tokens num_assistant_tokens_schedule "
        "assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size "
        "assistant_early_exit assistant_lookbehind target_lookbehind speculation_type "
        "compile_config disable_compile continuous_batching_config prefill_chunk_size "
        "_from_model_config transformers_version",
    .refused =
        "min_length=0 min_new_tokens=0 stop_strings encoder_repetition_penalty=1 "
        "no_repeat_ngram_size=0 encoder_no_repeat_ngram_size=0 bad_words_ids "
        "forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty "
        "suppress_tokens begin_suppress_tokens sequence_bias token_healing=false "
        "guidance_scale=1 watermarking_config assistant_ensemble_weight penalty_alpha=0 "
        "dola_layers constraints force_words_ids"};

constinit const KnownKeys module_keys{
    .name = "modules.json", .honoured = "type path", .harmless = "idx name", .refused = "kwargs"};

constinit const KnownKeys pooling_keys{
    .name = "pooling",
    .honoured =
        "pooling_mode pooling_mode_cls_token pooling_mode_max_tokens pooling_mode_mean_tokens "
        "pooling_mode_mean_sqrt_len_tokens pooling_mode_weightedmean_tokens "
        "pooling_mode_lasttoken include_prompt",
    .harmless = "embedding_dimension word_embedding_dimension"};

constinit const KnownKeys dense_keys{
    .name = "dense",
    .honoured = "in_features out_features bias activation_function use_residual",
    .refused =
        "module_input_name=sentence_embedding module_output_name=sentence_embedding init_weight "
        "init_bias"};

constinit const KnownKeys normalize_keys{
    .name = "normalize",
    .refused = "module_input_name=sentence_embedding module_output_name=sentence_embedding"};

constinit const KnownKeys sentence_model_keys{
    .name = "config_sentence_transformers.json",
    .honoured =
        "truncate_dim prompts default_prompt_name model_type similarity_fn_name activation_fn",
    .harmless = "__version__ requirements keep_in_fp32_modules"};

namespace {

constexpr KnownKeys sentence_module_keys{
    .name = "sentence_bert_config.json",
    .honoured =
        "max_seq_length do_lower_case modality_config processing_kwargs processor_kwargs "
        "tokenizer_args model_kwargs model_args config_kwargs config_args query_length "
        "document_length "
        "transformer_task module_output_name",
    .harmless = "unpad_inputs backend cache_dir",
    .refused = "tokenizer_name_or_path query_expansion"};

// Any other would change the model's configuration.
constexpr KnownKeys loading_keys{
    .name = "model_kwargs",
    .harmless =
        "trust_remote_code dtype torch_dtype attn_implementation use_safetensors "
        "low_cpu_mem_usage device_map add_pooling_layer",
    .refused = "*"};

constexpr KnownKeys processing_keys{.name = "processing_kwargs",
                                    .honoured = "text common",
                                    .harmless = "audio image video chat_template"};

constexpr KnownKeys text_processing_keys{
    .name = "processing_kwargs/text",
    .honoured = "max_length truncation add_special_tokens",
    .harmless =
        "padding pad_to_multiple_of padding_side return_tensors return_attention_mask "
        "return_token_type_ids",
    .refused =
        "stride=0 is_split_into_words=false return_overflowing_tokens=false "
        "split_special_tokens=false"};

constexpr KnownKeys tokenizer_keys{
    .name = "tokenizer_config.json",
    .honoured =
        "tokenizer_class model_max_length max_len truncation_side chat_template "
        "split_special_tokens clean_up_tokenization_spaces do_lower_case strip_accents "
        "tokenize_chinese_chars add_prefix_space legacy added_tokens_decoder "
        "additional_special_tokens extra_special_tokens model_specific_special_tokens *_token "
        "model_input_names",
    // Beside a tokenizer.json, Transformers drops the first two.
    .harmless =
        "add_bos_token add_eos_token name_or_path is_local local_files_only backend "
        "files_loaded verbose auto_map processor_class extra_ids padding_side "
        "pad_to_multiple_of pad_token_type_id max_length stride truncation_strategy errors "
        "trim_offsets use_default_system_prompt response_template response_schema "
        "chat_control_tokens vocab vocab_file merges merges_file tokenizer_file "
        "special_tokens_map_file full_tokenizer_file do_basic_tokenize never_split "
        "sp_model_kwargs spaces_between_special_tokens use_fast from_slow vocab_size unk_id "
        "trust_remote_code",
    .refused =
        "sanitize_control_tokens=false fix_mistral_regex=false fast_tokenizer_files "
        "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output=false"};

}  // namespace

std::span<const KnownKeys* const> all_known_keys() {
  static constexpr const KnownKeys* all[] = {
      &config_keys,          &rotary_keys,     &generation_keys,      &module_keys,
      &pooling_keys,         &dense_keys,      &normalize_keys,       &sentence_model_keys,
      &sentence_module_keys, &processing_keys, &text_processing_keys, &tokenizer_keys,
      &loading_keys};
  return all;
}

}  // namespace regard::model
